//! Line charts as inline SVG.

const SIZE: [f64; 2] = [460.0, 240.0];
/// The plot within it: from and to, across and then up.
const PLOT: [[f64; 2]; 2] = [[56.0, 444.0], [200.0, 12.0]];
/// A longer line is thinned to this many points, and one of up to a tenth of that has dots.
const MOST_POINTS: usize = 400;

pub(super) struct Line {
    pub name: String,
    /// A class of the page's style, which gives it a colour.
    pub class: &'static str,
    pub points: Vec<[f64; 2]>,
}

/// Users' names stay text.
pub(super) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// To four significant digits, with k, M or G.
pub(super) fn short(value: f64) -> String {
    let unit = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|(size, _)| value.abs() >= *size * 10.0);
    let (size, suffix) = unit.unwrap_or((1.0, ""));
    match value.abs() {
        0.0 | 1e-4..1e13 => {
            format!("{}{suffix}", format!("{:.3e}", value / size).parse().unwrap_or(value) + 0.0)
        }
        _ => format!("{value:.2e}"),
    }
}

/// Round numbers that enclose the values, and those between them.
fn ticks(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let (least, most) =
        values.fold((f64::MAX, f64::MIN), |(least, most), x| (least.min(x), most.max(x)));
    let span = (most - least).max(0.01 * most.abs()).max(if most == 0.0 { 1.0 } else { 1e-300 });
    let power = 10f64.powf((span / 5.0).log10().floor());
    let step =
        [1.0, 2.0, 5.0].into_iter().find(|it| span / (it * power) <= 5.0).unwrap_or(10.0) * power;
    let first = (least / step).floor();
    (0..=((most / step).ceil() - first).clamp(1.0, 8.0) as usize)
        .map(|tick| (first + tick as f64) * step)
        .collect()
}

/// Nothing, if no line has a point.
pub(super) fn draw(title: &str, across: &str, mut lines: Vec<Line>) -> String {
    lines.retain(|line| !line.points.is_empty());
    if lines.is_empty() {
        return String::new();
    }
    let axes = [0, 1]
        .map(|axis| ticks(lines.iter().flat_map(|line| &line.points).map(|point| point[axis])));
    let place = |axis: usize, value: f64| {
        let (ticks, [from, to]) = (&axes[axis], PLOT[axis]);
        from + (to - from) * (value - ticks[0]) / (ticks[ticks.len() - 1] - ticks[0])
    };
    let ([left, right], [bottom, _], mut svg) = (PLOT[0], PLOT[1], String::new());
    for (tick, y) in axes[1].iter().map(|tick| (short(*tick), place(1, *tick))) {
        svg += &format!(
            r#"<path class="grid" d="M{left} {y:.1}H{right}"/><text x="{}" y="{:.1}" text-anchor="end">{tick}</text>"#,
            left - 6.0,
            y + 4.0
        );
    }
    let labels = axes[0].iter().map(|tick| (short(*tick), place(0, *tick), bottom + 16.0));
    for (text, x, y) in labels.chain([(escape(across), (left + right) / 2.0, bottom + 34.0)]) {
        svg += &format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{text}</text>"#);
    }
    let mut legend = String::new();
    for Line { name, class, points } in &lines {
        let every = points.len().div_ceil(MOST_POINTS);
        let thinned = points
            .iter()
            .rev()
            .step_by(every)
            .map(|[x, y]| format!("{:.1},{:.1}", place(0, *x), place(1, *y)));
        svg += &format!(
            r#"<polyline class="{class}" points="{}"/>"#,
            thinned.collect::<Vec<_>>().join(" ")
        );
        let has_dots = points.len() == 1
            || (points.len() <= MOST_POINTS / 10 && !["window", "ideal"].contains(class));
        for [x, y] in points.iter().filter(|_| has_dots) {
            let (hint, cx, cy) = (
                format!("{}: {} at {}", escape(name), short(*y), short(*x)),
                place(0, *x),
                place(1, *y),
            );
            svg += &format!(
                r#"<circle class="{class}" cx="{cx:.1}" cy="{cy:.1}" r="3.5"><title>{hint}</title></circle>"#
            );
        }
        legend += &format!(r#"<span><i class="{class}"></i>{}</span>"#, escape(name));
    }
    let (title, [width, height]) = (escape(title), SIZE);
    format!(
        r#"<figure><figcaption><b>{title}</b>{legend}</figcaption><svg viewBox="0 0 {width} {height}" role="img" aria-label="{title}">{svg}</svg></figure>"#
    )
}
