from types import SimpleNamespace


def load_nvidia_dynamic_lib(name):
    return SimpleNamespace(abs_path=f"lib{name}.so.13")
