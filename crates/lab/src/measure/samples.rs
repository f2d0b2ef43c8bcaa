//! Repeated measurements of one quantity.

/// One or more measured values, sorted.
#[derive(Debug)]
pub struct Samples(Vec<f64>);

impl Samples {
    /// Fails if there is no value.
    #[track_caller]
    pub fn new(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        assert!(!values.is_empty(), "nothing was measured");
        values.sort_unstable_by(f64::total_cmp);
        Self(values)
    }

    /// How many values there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The percentile by the nearest-rank method.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.count() * percent).div_ceil(100) - 1]
    }

    /// The 50th percentile.
    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    /// Half the range between the quartiles.
    pub fn noise(&self) -> f64 {
        (self.percentile(75) - self.percentile(25)) / 2.0
    }
}
