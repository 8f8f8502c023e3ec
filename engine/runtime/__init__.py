"""What the machine offers: devices, random streams, ranks, clocks and process signals."""
