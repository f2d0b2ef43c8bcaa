//! Services, EndpointSlices and endpoint selection for sluice.
