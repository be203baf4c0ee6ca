"""The plug-in that steers verl. A job turns it on with `+trimtab.policy=default`; see docs/verl.md.

`hook` is what verl loads, `job` says what a config lets Trimtab steer, and `steering` joins the controller to the
trainer. `levers` changes the job, `signals` and `probe` read it, and `engine` is the part inside the training workers.
"""
