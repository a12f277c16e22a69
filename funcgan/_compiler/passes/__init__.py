def simplify(m):
    pass


def specialize(m):
    pass


def variant():
    return ""
