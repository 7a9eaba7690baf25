# Packs the tree that scripts/package has staged, in a form that RHEL 7 can read.
%define _binary_payload w9.gzdio
%define _build_id_links none
%define __os_install_post %{nil}

Name: gpu-hooks
Version: %{gpu_hooks_version}
Release: 1
Summary: GPU prologue, epilogue and checks for batch schedulers
License: MIT
AutoReqProv: no
Requires: glibc >= 2.17

%description
Gives each job under Grid Engine, Torque, OpenPBS or Slurm free, healthy GPUs
of its own, and cleans up after it. Installing it changes no scheduler.

%install
cp -a %{gpu_hooks_stage}/usr %{buildroot}/

%files
%defattr(-,root,root,-)
/usr/bin/*
/usr/lib/systemd/system/*
/usr/share/gpu-hooks
%doc /usr/share/doc/gpu-hooks
/usr/share/man/man*/*
/usr/share/bash-completion/completions/*
/usr/share/zsh/site-functions/*
/usr/share/fish/vendor_completions.d/*
