"""Speed, memory and quality benchmarks. `python -m tools.benchmarks` lists them."""
