"""Provider credentials: storage, resolution, login flows and request headers."""
