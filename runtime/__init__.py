"""Calling kernels. Its packages are layers, each of which imports only those before it:

native, devices, arrays, code, call, entry, python

The modules beside them serve all the layers.
"""
