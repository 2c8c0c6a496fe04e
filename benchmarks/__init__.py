"""Fusile's benchmarks. Run them from the root of the repository, as in `python -m benchmarks.run suite`.

`run` times sets of cases beside Fusile's peers, and `report` and `chart` present what it saved.

| Folder | Job |
|---|---|
| `harness` | how anything is compiled, timed and checked |
| `cases` | what `run` times |
| `fitting` | times many plans of each kernel, and fits the schedulers' time models to them |
| `studies` | scripts that each answer one question which is not a table of cases and peers |
| `peers` | packs nvFuser and Thunder for a machine with no network |
"""
