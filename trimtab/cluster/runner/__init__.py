"""The entry to a runner's process."""

from trimtab.own_packages import prefer_own_packages

prefer_own_packages()  # Ray's workers enter our code here
