"""Where things lie in a rank's symmetric workspace. All offsets are in int64 words unless they say bytes.

It holds a header, then a record for each channel, then two slots for each channel. Block b of a kernel uses
channel b, and talks only to block b of the other ranks. A channel counts its barriers in steps. Whatever is
read after step s was written after step s - 1, in the slot of s's parity. So no slot is ever rewritten while
a peer may still read it, whichever calls follow each other.
"""

MAX_RANKS = 8
MAX_CHANNELS = 256

# The header. OFFSETS holds the distance to each rank's workspace, and MIRROR to the host's copy of FAULT.
RANK, SIZE, TIMEOUT, MIRROR, FAULT = range(5)
OFFSETS = 8
HEADER = 64

# A record. ARRIVALS has a word for each parity and rank; SIGNALS and TAKEN count signals from each rank.
ARRIVALS, SIGNALS, TAKEN, STEP = 0, 16, 24, 32
RECORD = 64

SLOTS = HEADER + MAX_CHANNELS * RECORD
SLOT_BYTES = 2**18


def workspace_bytes(channels: int) -> int:
    return 8 * SLOTS + 2 * channels * SLOT_BYTES
