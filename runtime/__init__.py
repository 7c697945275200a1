"""Calling kernels. Its packages are layers, each of which imports only those before it:

native, devices, arrays, code, call, entry, python

`transforms` shares the last: a kernel routes calls to it, and it calls kernels in turn.
The modules beside them serve all the layers.
"""
