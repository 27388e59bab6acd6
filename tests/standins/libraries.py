"""Builds stand-ins for NVIDIA's libraries: `python libraries.py FOLDER`.

FOLDER holds onnxruntime-gpu and CUDA's headers, and gets the libraries in `lib`. On them the real
provider reads its options, places nodes, chooses cuDNN's engines and captures graphs.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

WRITTEN = Path(__file__).with_name("nvidia.c").read_text()
# onnxruntime and convserve open these by name, so the provider's file does not list them.
OPENED_LATE = {"libcudnn.so.9", "libnvjpeg.so.13"}
UNLOGGED = re.compile(r"__cuda(?!Launch)|cudnnBackend")


def definition(name):
    if re.search("Create|Instantiate", name):
        return f'int {name}(void** handle) {{ return make_handle("{name}", handle); }}'
    result = "0" if UNLOGGED.match(name) else f'note("{name}", 0)'
    return f"int {name}() {{ return {result}; }}"


def build(folder):
    provider = folder / "onnxruntime/capi/libonnxruntime_providers_cuda.so"

    def found(pattern, *command):
        return set(re.findall(pattern, subprocess.check_output([*command, provider], text=True)))

    names = found(r"\b((?:__)?cu(?:da|blas|rand|[A-Z])\w+)", "nm", "--dynamic", "--undefined-only")
    names |= found(r"(?m)^cudnn[A-Z]\w+$", "strings")
    names -= set(re.findall(r"(\w+)\(", WRITTEN))

    (out := folder / "lib").mkdir()
    (out / "all.c").write_text("\n".join([WRITTEN, *map(definition, sorted(names))]))
    include = f"-I{folder}/nvidia/cu13/include"
    subprocess.run(["gcc", "-w", "-c", "-fPIC", include, "all.c"], cwd=out, check=True)
    for library in found(r"\[(libcu[^]]+)]", "readelf", "--dynamic") | OPENED_LATE:
        # The provider asks for each symbol in a version that is named after its library.
        link = f"-Wl,-soname,{library},--default-symver"
        subprocess.run(["gcc", "-shared", link, "all.o", "-o", library], cwd=out, check=True)
    shutil.rmtree(folder / "nvidia")  # Or onnxruntime would load the real runtime from there.


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve())
