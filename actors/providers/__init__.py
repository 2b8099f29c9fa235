"""Model providers: their catalog, credentials and HTTP APIs."""
