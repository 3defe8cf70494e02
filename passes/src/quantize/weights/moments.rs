//! The mean and covariance of the rows that a layer's weights multiply.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2};
use qcc_ir::Tensor;
use qcc_ir::ops::Conv;

/// Rows wait until there are this many, so that each pass over the products is worth its memory traffic.
const BATCH: usize = 64;

/// How rows are taken from a layer's data: a convolution's patches, or a matrix's rows.
pub(crate) struct Unfolding {
    /// The operator and the shape of its weights.
    conv: Option<(Conv, Vec<usize>)>,
    taps: usize,
    depth: usize,
    groups: usize,
    /// The most columns whose covariance is kept together.
    block: usize,
    rows_per_sample: usize,
}

impl Unfolding {
    /// Narrow weights have more to gain, so they get larger blocks and more rows.
    pub fn new(conv: Option<(Conv, Vec<usize>)>, depth: usize, bits: u8, samples: usize) -> Self {
        let (taps, groups) =
            conv.as_ref().map_or((1, 1), |(conv, shape)| (shape[1..shape.len() - 1].iter().product(), conv.groups));
        let (block, least_rows) = if bits < 7 { (1152, 16384) } else { (288, 4096) };
        // A small layer can afford more.
        let rows =
            ((1 << 26) / (groups * taps * depth * block.min(taps * depth)).max(1)).clamp(least_rows, 4 * least_rows);
        Self { conv, taps, depth, groups, block, rows_per_sample: rows.div_ceil(samples.max(1)) }
    }

    pub fn empty_moments(&self) -> Moments {
        Moments::new(self.groups, self.taps, self.depth, self.block)
    }

    /// Some rows of one sample, each laid out as group, tap, channel. Which ones depends only on `seed`.
    pub fn rows(&self, data: &Tensor, seed: u64) -> Vec<f32> {
        let (values, width) = (data.to_f32(), self.groups * self.taps * self.depth);
        let geometry = self.conv.as_ref().and_then(|(conv, shape)| conv.geometry(data.shape(), shape).ok());
        let available = geometry.map_or(values.len() / width, |geometry| geometry.pixel_count());
        let (count, mut rng) = (available.min(self.rows_per_sample), fastrand::Rng::with_seed(seed));
        let mut rows = vec![0.0; count * width];
        for (index, row) in rows.chunks_mut(width).enumerate() {
            let picked = rng.u64((index * available / count) as u64..((index + 1) * available / count) as u64) as usize;
            let Some(geometry) = &geometry else {
                row.copy_from_slice(&values[picked * width..][..width]);
                continue;
            };
            for (tap, source) in geometry.taps(picked) {
                let pixel = values[source * geometry.channels..][..geometry.channels].chunks(self.depth);
                for (group, channels) in row.chunks_mut(self.taps * self.depth).zip(pixel) {
                    group[tap * self.depth..].iter_mut().zip(channels).for_each(|(to, from)| *to = *from);
                }
            }
        }
        rows
    }
}

/// Sums over rows, and sums of products within blocks of columns. A block holds all the taps of some channels.
#[derive(Debug)]
pub(crate) struct Moments {
    /// The columns of each block, within a group.
    blocks: Vec<Vec<usize>>,
    /// For each group, and each of its blocks.
    products: Vec<Array2<f32>>,
    sums: Vec<f64>,
    pending: Vec<f32>,
    count: usize,
}

/// A block's covariance as `M·D·Mᵀ`, with `M` unit upper triangular and the columns in the order of rounding.
pub(super) struct Factor {
    pub columns: Vec<usize>,
    /// Row `k` holds `M[j][k]` for each `j` before `k`, then `D[k]`.
    pub triangle: Vec<Vec<f32>>,
}

impl Moments {
    pub fn new(groups: usize, taps: usize, depth: usize, block: usize) -> Self {
        let channels = depth.div_ceil(depth.div_ceil((block / taps).max(1)));
        let columns = |first: usize| {
            (0..taps)
                .flat_map(|tap| (first..depth.min(first + channels)).map(move |channel| tap * depth + channel))
                .collect::<Vec<_>>()
        };
        // A kernel may have more taps than a block has room for.
        let blocks: Vec<Vec<_>> = (0..depth)
            .step_by(channels)
            .flat_map(|first| columns(first).chunks(block).map(<[_]>::to_vec).collect::<Vec<_>>())
            .collect();
        let products =
            (0..groups).flat_map(|_| blocks.iter().map(|block| Array2::zeros((block.len(), block.len())))).collect();
        Self { blocks, products, sums: vec![0.0; groups * taps * depth], pending: Vec::new(), count: 0 }
    }

    pub fn groups(&self) -> usize {
        self.products.len() / self.blocks.len()
    }

    pub fn add(&mut self, rows: &[f32]) {
        self.pending.extend_from_slice(rows);
        if self.pending.len() >= BATCH * self.sums.len() {
            self.flush();
        }
    }

    /// Takes in the rows that are waiting. Call it after the last [`add`](Self::add).
    pub fn flush(&mut self) {
        let (pending, width) = (std::mem::take(&mut self.pending), self.sums.len());
        let (count, group_width) = (pending.len() / width, width / self.groups());
        let mut gathered = Vec::new();
        for (index, products) in self.products.iter_mut().enumerate() {
            let (first, columns) = (index / self.blocks.len() * group_width, &self.blocks[index % self.blocks.len()]);
            gathered.clear();
            pending.chunks(width).for_each(|row| gathered.extend(columns.iter().map(|column| row[first + column])));
            if let Ok(rows) = ArrayView2::from_shape((count, columns.len()), &gathered) {
                general_mat_mul(1.0, &rows.t(), &rows, 1.0, products);
            }
        }
        pending.chunks(width).for_each(|row| self.sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum += f64::from(x)));
        self.count += count;
    }

    /// Whether there were rows, all finite.
    pub fn is_usable(&self) -> bool {
        self.count > 1 && self.products.iter().all(|products| products.diag().iter().all(|x| x.is_finite()))
    }

    /// The mean of each column of one group.
    pub fn means(&self, group: usize) -> Vec<f32> {
        let width = self.sums.len() / self.groups();
        self.sums[group * width..][..width].iter().map(|sum| (sum / self.count as f64) as f32).collect()
    }

    fn blocks_of(&self, group: usize) -> impl Iterator<Item = (&Vec<usize>, &Array2<f32>)> {
        self.blocks.iter().zip(&self.products[group * self.blocks.len()..])
    }

    /// The variance of each column of one group, kept above zero for what the samples did not show.
    pub fn variances(&self, group: usize) -> Vec<f32> {
        let means = self.means(group);
        let mut variances = vec![0.0; means.len()];
        for (&column, &sum) in self.blocks_of(group).flat_map(|(columns, products)| columns.iter().zip(products.diag()))
        {
            let square = sum / self.count as f32;
            variances[column] = (square - means[column] * means[column]).max(1e-3 * square);
        }
        let floor = (1e-3 * variances.iter().sum::<f32>() / variances.len() as f32).max(1e-30);
        variances.iter().map(|variance| variance + floor).collect()
    }

    /// The factors of one group's blocks.
    pub(super) fn factors(&self, group: usize) -> Vec<Factor> {
        use rayon::prelude::*;
        let (means, variances) = (self.means(group), self.variances(group));
        let factor = |&(columns, products): &(&Vec<usize>, &Array2<f32>)| {
            // The columns that matter most go first, while the most others are left to make up for them.
            let mut order: Vec<_> = (0..columns.len()).collect();
            order.sort_by(|&a, &b| variances[columns[b]].total_cmp(&variances[columns[a]]));
            // Few rows show correlations that are not there.
            let damping = 0.01 + 0.25 * columns.len() as f32 / self.count as f32;
            let covariance = |a: usize, b: usize| match a == b {
                true => variances[columns[a]] * (1.0 + damping),
                false => products[(a, b)] / self.count as f32 - means[columns[a]] * means[columns[b]],
            };
            let mut triangle: Vec<Vec<_>> =
                (0..order.len()).map(|k| order[..=k].iter().map(|&j| covariance(order[k], j)).collect()).collect();
            for k in (0..order.len()).rev() {
                let (earlier, own) = triangle.split_at_mut(k);
                let own = &mut own[0];
                own[k] = own[k].max(damping * variances[columns[order[k]]]);
                let inverse = 1.0 / own[k];
                for (row, share) in earlier.iter_mut().zip(own.iter().map(|x| x * inverse)) {
                    row.iter_mut().zip(own.iter()).for_each(|(x, own)| *x -= share * own);
                }
                own[..k].iter_mut().for_each(|x| *x *= inverse);
            }
            Factor { columns: order.iter().map(|&index| columns[index]).collect(), triangle }
        };
        self.blocks_of(group).collect::<Vec<_>>().par_iter().map(factor).collect()
    }
}
