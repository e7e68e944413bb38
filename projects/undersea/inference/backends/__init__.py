"""The runtimes that execute a model. Each is imported only when it is selected."""
