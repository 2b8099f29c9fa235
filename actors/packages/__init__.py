"""Packages: installable bundles of extensions, skills, prompts, themes and roles."""
