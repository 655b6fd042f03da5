"""A library's profiler. Each module has a class `Profiler(folder, rank)`, made anew for each cycle of the schedule.

It is told `warm_up()`, then `record(step)` before each step that is to be recorded, and lastly `stop()`.
"""
