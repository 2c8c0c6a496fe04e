"""Lets `python -m fusile` run the `fusile` command."""

from fusile.tools.cli import main

raise SystemExit(main())
