"""The wire and storage formats, one package a version."""
