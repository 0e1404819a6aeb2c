"""One feature each. The provider works without any of them."""
