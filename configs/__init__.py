"""The configs, which ship in the wheel as ``undersea.configs``."""
