//! Test support for sluice: namespaces, a control plane and traffic.
