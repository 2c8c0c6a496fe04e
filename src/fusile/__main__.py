"""`python -m fusile`."""

from fusile.tools.cli import main

raise SystemExit(main())
