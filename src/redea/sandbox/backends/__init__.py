"""The ways to confine the stub, one module each. `base.Backend` is their interface.

A backend declares its capabilities, checks that it is available, launches the stub's interpreter
and writes the plan that the stub follows. To add one, subclass `Backend` and list it in
`stub_process.BACKENDS`. If the stub has to confine itself, also add a subclass of
`stub.confinement.Confinement`.
"""
