"""The provider and model catalog: definitions, capabilities, prices and model selection."""
