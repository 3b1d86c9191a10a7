"""One folder for each op: its call, its formula, its public function, sample cases and back ends."""
