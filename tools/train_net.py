#!/usr/bin/env python
"""Train or score the model of a lazy config: the same as ``python -m undersea.train_net``."""

from undersea.train_net import main

if __name__ == "__main__":
    main()
