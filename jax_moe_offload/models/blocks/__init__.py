"""The parts that families share. A block is a frozen dataclass of sizes: it names its weights and applies them."""
