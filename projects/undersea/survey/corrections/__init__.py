"""Turn edited annotation files, other surveys and drawn boxes into annotations."""
