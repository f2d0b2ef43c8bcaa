apiVersion: v2
name: sluice
description: A replacement for kube-proxy
version: 0.1.0
appVersion: 0.1.0
