"""Schedule and run a batch's episodes, locally or on a cluster."""
