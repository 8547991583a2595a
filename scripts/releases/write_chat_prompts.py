"""Print chat prompts for training, as JSON Lines. They are model-written, and share no topic with chat_prompts.txt."""

import json
import random

# Each kind of topic, with the requests that suit it. Entries are separated by "|".
KINDS = [
    (
        "photosynthesis|inflation|a black hole|democracy|DNA|a volcano|electricity|evolution|a vaccine|the internet|"
        "machine learning|a rainbow|an earthquake|compound interest|a database|jazz|recycling|the water cycle|"
        "an atom|a mortgage|encryption|a glacier|poetry|the immune system|a prime number|magnetism|a constitution",
        "What is {}?|Explain {} in one sentence.|Why does {} matter?|Tell me a fact about {}.|Define {}.|"
        "Can you describe {} simply?|I have a test on {} tomorrow. What should I know?",
    ),
    (
        "make pancakes|change a tyre|save money|learn Spanish|write a cover letter|grow basil|train a puppy|"
        "run a faster mile|sort a dictionary in Python|remove a coffee stain|make friends|study for an exam|"
        "brew tea|back up my laptop|paint a wall|give a speech|tie a tie|stop procrastinating|play the guitar",
        "How do I {}?|What is the easiest way to {}?|Give me one tip to help me {}.|I want to {}. Where do I start?|"
        "List three steps to {}.|Is it hard to {}?",
    ),
    (
        "Japan|Egypt|Brazil|Norway|Kenya|Canada|Italy|India|Peru|Greece|Vietnam|Mexico|Poland|Morocco|Ireland",
        "Which language do people speak in {}?|Where is {}?|Name a city in {}.|What food is {} known for?|"
        "When should I visit {}?|Is {} an island?",
    ),
    (
        "the ocean|a lost key|an old robot|autumn|a train journey|friendship|a dragon|the moon|a bakery|a storm|"
        "a garden|a lighthouse|Monday morning|a red balloon|an owl|a birthday",
        "Write a haiku about {}.|Begin a story about {}.|Suggest a title for a book about {}.|"
        "Give me three words for {}.|Say something cheerful about {}.",
    ),
    (
        "Marie Curie|Isaac Newton|Cleopatra|Mozart|Nelson Mandela|Ada Lovelace|Picasso|Confucius|Darwin|Frida Kahlo",
        "Who was {}?|What is {} famous for?|When did {} live?|Where was {} born?",
    ),
    (
        "tea or coffee|a bus or a bicycle|renting or buying|a novel or a film|Java or Rust|swimming or running",
        "Which is better, {}?|Help me choose: {}?|Which would you pick, {}? Answer briefly.",
    ),
]

if __name__ == "__main__":
    prompts = [ask.format(topic) for topics, asks in KINDS for topic in topics.split("|") for ask in asks.split("|")]
    random.Random(0).shuffle(prompts)
    for prompt in prompts:
        print(json.dumps({"messages": [{"role": "user", "content": prompt}]}))
