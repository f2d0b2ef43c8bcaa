//! Repeated measurements of one quantity.

/// One or more measured values, sorted.
pub(crate) struct Samples(Vec<f64>);

impl Samples {
    #[track_caller]
    pub(crate) fn new(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        assert!(!values.is_empty(), "nothing was measured");
        values.sort_unstable_by(f64::total_cmp);
        Self(values)
    }

    pub(crate) fn count(&self) -> usize {
        self.0.len()
    }

    /// The percentile by the nearest-rank method.
    pub(crate) fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.count() * percent).div_ceil(100) - 1]
    }

    pub(crate) fn median(&self) -> f64 {
        self.percentile(50)
    }

    /// Half the range between the quartiles.
    pub(crate) fn noise(&self) -> f64 {
        (self.percentile(75) - self.percentile(25)) / 2.0
    }
}
