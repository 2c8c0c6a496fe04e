"""What both frontends know of ATen: its symbolic sizes, its graphs, and the rules that write its ops in the IR."""
