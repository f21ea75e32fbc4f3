//! `latency_target`: the search for the greatest depth that meets it, in fio's steps.

pub struct DepthSearch {
    pub depth: usize,
    most: usize,
    /// The greatest that has met the target, and the least that has not.
    good: usize,
    bad: Option<usize>,
}

impl DepthSearch {
    pub fn new(most: usize) -> Self {
        Self { depth: 1, most, good: 1, bad: None }
    }

    /// Takes how the current depth did, and moves to the next. True if it has been found.
    pub fn step(&mut self, has_met_target: bool) -> bool {
        let tried = self.depth;
        if has_met_target {
            self.good = tried;
            self.depth = self.bad.map_or(2 * tried, |bad| tried.midpoint(bad)).min(self.most);
        } else {
            (self.good, self.bad) = (self.good.min(tried - 1).max(1), Some(tried));
            self.depth = tried.midpoint(self.good);
        }
        has_met_target && self.depth == tried
    }
}

#[test]
fn it_finds_the_greatest_depth_that_meets_the_target() {
    for most in 1..=70 {
        for best in 1..=80 {
            let mut search = DepthSearch::new(most);
            assert!((0..16).any(|_| search.step(search.depth <= best)));
            assert_eq!(search.depth, best.min(most));
        }
    }
}
