def words(text: str) -> list[str]:
    """
    >>> words("to be  or not")
    ['to', 'be', 'or', 'not']
    """
    return text.split()
