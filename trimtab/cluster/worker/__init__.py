"""The code that runs in a slot's own processes, as opposed to the driver's."""

from trimtab.own_packages import prefer_own_packages

prefer_own_packages()  # Ray's workers enter our code here
