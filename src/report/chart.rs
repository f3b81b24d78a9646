//! Line charts as inline SVG.

const SIZE: [f64; 2] = [460.0, 240.0];
/// Where the axes start and end within `SIZE`: first x, then y.
const PLOT: [[f64; 2]; 2] = [[56.0, 444.0], [200.0, 12.0]];
/// A longer line is thinned to this many points, and one of up to a tenth of that has dots.
const MOST_POINTS: usize = 400;

pub(crate) struct Line<'a> {
    pub name: &'a str,
    /// A class of the page's style, which gives it a colour.
    pub class: &'static str,
    pub points: Vec<[f64; 2]>,
}

/// Escapes text for HTML, since names come from the user.
pub(crate) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// Formats a number to four significant digits, with k, M or G.
pub(super) fn short(value: f64) -> String {
    let units = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    let unit = units.into_iter().find(|(size, _)| value.abs() >= *size * 10.0);
    let (size, suffix) = unit.unwrap_or((1.0, ""));
    match value.abs() {
        0.0 | 1e-4..1e13 => {
            format!("{}{suffix}", format!("{:.3e}", value / size).parse().unwrap_or(value) + 0.0)
        }
        _ => format!("{value:.2e}"),
    }
}

/// The ticks of an axis: evenly spaced round numbers that enclose the values.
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

/// A chart with `x_label` under its x axis, or an empty string if no line has a point.
pub(crate) fn draw(title: &str, x_label: &str, mut lines: Vec<Line<'_>>) -> String {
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
    for (text, x, y) in labels.chain([(escape(x_label), (left + right) / 2.0, bottom + 34.0)]) {
        svg += &format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{text}</text>"#);
    }
    let mut legend = String::new();
    for Line { name, class, points } in &lines {
        let name = escape(name);
        let every = points.len().div_ceil(MOST_POINTS);
        let pixel = |[x, y]: &[f64; 2]| format!("{:.1},{:.1}", place(0, *x), place(1, *y));
        let thinned = points.iter().rev().step_by(every).map(pixel).collect::<Vec<_>>().join(" ");
        svg += &format!(r#"<polyline class="{class}" points="{thinned}"/>"#);
        let is_short = points.len() <= MOST_POINTS / 10 && !["window", "ideal"].contains(class);
        if is_short || points.len() == 1 {
            for [x, y] in points {
                let hint = format!("{name}: {} at {}", short(*y), short(*x));
                let (cx, cy) = (place(0, *x), place(1, *y));
                svg += &format!(
                    r#"<circle class="{class}" cx="{cx:.1}" cy="{cy:.1}" r="3.5"><title>{hint}</title></circle>"#
                );
            }
        }
        legend += &format!(r#"<span><i class="{class}"></i>{name}</span>"#);
    }
    let (title, [width, height]) = (escape(title), SIZE);
    format!(
        r#"<figure><figcaption><b>{title}</b>{legend}</figcaption><svg viewBox="0 0 {width} {height}" role="img" aria-label="{title}">{svg}</svg></figure>"#
    )
}
