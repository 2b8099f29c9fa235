"""The scoring profiles: `classic` and `strict`."""
