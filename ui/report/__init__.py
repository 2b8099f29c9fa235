"""Render a batch's results as HTML, CSV and JUnit XML."""
