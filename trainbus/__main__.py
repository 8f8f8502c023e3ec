"""`python -m trainbus` is the `trainbus` command."""

import sys

from trainbus.sinks.cli import main

if __name__ == "__main__":
    sys.exit(main())
