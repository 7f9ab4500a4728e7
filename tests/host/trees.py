"""Made-up hosts: the few files of /sys, /dev, /proc and site-packages that we read."""


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def install(site, dist, version, *, source="", description="", entry_points="", requires=()):
    module = dist.replace("-", "_")
    write(site / module / "__init__.py", source)
    info = site / f"{module}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {need}\n" for need in requires)
    write(info / "METADATA", f"Name: {dist}\nVersion: {version}\n{needs}\n{description}\n")
    write(info / "entry_points.txt", entry_points)


def make_host(root, *, product=None, chips=0, family="Inf2", ram_gib=15.3, device_files=True):
    write(root / "proc/meminfo", f"MemTotal: {int(ram_gib * 2**20)} kB\n")
    if product:
        write(root / "sys/devices/virtual/dmi/id/product_name", f"{product}\n")
    for chip in range(chips):
        device = root / f"sys/devices/virtual/neuron_device/neuron{chip}"
        write(device / "info/architecture/instance_type", f"{family}\n")
        write(root / "sys/module/neuron/version", "2.19.64.0\n")
        if device_files:
            write(root / f"dev/neuron{chip}")
    return root
