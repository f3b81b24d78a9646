//! What a column's name suggests about its values.

#[derive(Clone, Copy)]
pub(crate) struct Heading<'a>(pub &'a str);

const IDS: &str = "id key code uid uuid index";
/// Things that usually have ids in a recommender's data.
const ENTITIES: &str = "user item customer member visitor account author creator product sku \
    movie video song track artist book article news ad advertiser campaign creative publisher app \
    site shop store seller merchant brand category genre tag device city country region zip query";
const QUANTITIES: &str = "count cnt num number n nb total per sum avg mean max min days";
const TIMES: &str = "time timestamp ts date datetime at epoch unixtime ctime mtime created updated";
const PERIODS: &str = "year month week day hour dt ds";

impl<'a> Heading<'a> {
    /// The name, and the type that RecBole's files put after it.
    pub fn split(self) -> (&'a str, &'a str) {
        let is_type = |kind: &str| ["token", "token_seq", "float", "float_seq"].contains(&kind);
        self.0.rsplit_once(':').filter(|(_, kind)| is_type(kind)).unwrap_or((self.0, ""))
    }

    pub fn is_token(self) -> bool {
        self.split().1.starts_with("token")
    }

    /// Whether RecBole's type says that a cell holds a list with spaces between its values.
    pub fn is_sequence(self) -> bool {
        self.split().1.ends_with("_seq")
    }

    pub fn is_an_id(self) -> bool {
        self.words().last().is_some_and(|last| is_among(last, IDS))
            || self.split().0.ends_with("ID")
    }

    /// True for `user_id` and `user`, and false for `clicks_per_user`.
    pub fn is_an_id_or_entity(self) -> bool {
        let words = self.words();
        let is_entity = |word: &str| {
            let id = |stem| is_among(stem, ENTITIES);
            id(word) || word.strip_suffix("id").is_some_and(id)
        };
        self.is_an_id()
            || (words.last().is_some_and(|last| is_entity(last))
                && !words.iter().any(|word| is_among(word, QUANTITIES)))
    }

    pub fn is_a_time(self) -> bool {
        self.words().iter().any(|word| is_among(word, TIMES))
    }

    /// Also true for `day` and `dt`, which may number periods.
    pub fn is_a_time_or_period(self) -> bool {
        self.is_a_time() || self.words().last().is_some_and(|word| is_among(word, PERIODS))
    }

    /// The words of a name in `snake_case` or `camelCase`, in lower case.
    fn words(self) -> Vec<String> {
        let (mut spaced, mut after_lower) = (String::new(), false);
        for c in self.split().0.chars() {
            spaced.extend((after_lower && c.is_uppercase()).then_some(' '));
            spaced.extend(if c.is_alphanumeric() { c } else { ' ' }.to_lowercase());
            after_lower = c.is_lowercase();
        }
        spaced.split_whitespace().map(str::to_owned).collect()
    }
}

fn is_among(word: &str, words: &str) -> bool {
    words.split_whitespace().any(|known| known == word)
}
