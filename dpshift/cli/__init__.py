"""The `dpshift` commands. Only this layer prints or exits.

`main` lists them, and each has a module that declares its flags as `arguments` describes. They
import JAX and NumPy inside their functions, so that help and errors come at once.
"""
