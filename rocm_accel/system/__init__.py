"""What the other folders need from the operating system and from torch. It knows no op and no host."""
