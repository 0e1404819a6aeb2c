"""Tools: how they are declared, and how a reply's calls get their results."""
