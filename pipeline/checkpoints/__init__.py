"""From a safetensors checkpoint to a graph whose weights are recipes. Only the builders' own process imports torch."""
