"""`%load_ext rewriter`, and `%run`. docs/notebooks.md tells what users can rely on.

A kernel is seeded once, and each cell that trains is a run of its own. The cells before it may have run in any order,
so a run is not identified by them, but by what they left: the state that the cell can reach.

    kernel      hooks into IPython, and keeps the seeded process between the runs
    cells       a cell's source, and the project that such cells belong to
    magics      the Python code inside `%%time` and the like
    names       which of the notebook's variables some code uses, and which statements made them
    finding     which loops a cell will reach
    recoding    gives functions that exist already the code with our calls, for the length of a run
    reach       the digests of what a cell can reach
    start       the state in which a cell began, and the way back to it after the stop button
    selection   which stored run a cell goes on with
    training    the run of one cell
    scripts     the run of a script under `%run`
"""
