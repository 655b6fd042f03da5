def install(process):
    pass
