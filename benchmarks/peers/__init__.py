"""The other quantizers, each as a script at its best setting."""
