"""Terminal input and output: styled text, themes, key decoding and the text editor."""
