"""The loader of lazy configs, and the resolvers of their interpolations."""
