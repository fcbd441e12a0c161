"""Made-up PCI buses, as Linux shows them under /sys/bus/pci/devices."""

V6E, V7X = ("0x1ae0", "0x006f"), ("0x1ae0", "0x0076")
GOOGLE_NIC, OTHER_VENDOR = ("0x1ae0", "0x0042"), ("0x8086", "0x0076")


def pci_bus(folder, devices):
    for address, (vendor, device) in devices.items():
        (folder / address).mkdir()
        (folder / address / "vendor").write_text(f"{vendor}\n")
        (folder / address / "device").write_text(f"{device}\n")
    return folder


def v6e_host(folder):
    """Eight chips of one device each."""
    return pci_bus(folder, {f"0000:00:0{chip}.0": V6E for chip in range(8)})


def v7x_host(folder):
    """Four chips of two devices each."""
    functions = {f"0000:00:0{chip}.{core}": V7X for chip in range(4) for core in range(2)}
    return pci_bus(folder, functions | {"0000:00:09.0": GOOGLE_NIC})
