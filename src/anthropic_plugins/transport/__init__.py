"""The one package that imports the SDK, itself imported on first use. It hands out mappings."""
